"""Adding vectors across sites. Nothing here does I/O: it yields what to send and wait for."""
