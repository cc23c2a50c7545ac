"""Open each supported source format as a `RawTable`."""
