"""Memory and CPU before launch. Data in, data out."""
