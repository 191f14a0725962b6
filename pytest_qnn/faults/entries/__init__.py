"""The catalogue's entries, by family. Within a file they stand in the order of their ids."""
