"""The loop: records attempts, reads history, asks the deciders."""
