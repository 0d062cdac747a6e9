"""Worker types that size every run, however it was started."""
