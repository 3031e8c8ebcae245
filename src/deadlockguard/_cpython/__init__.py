"""Everything that relies on how CPython works, or on private names of its standard library."""
