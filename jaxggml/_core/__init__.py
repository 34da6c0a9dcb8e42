"""Arrays, formats, the native modules, and what turns a declaration into a primitive."""
