"""`embank copy` with URLs. The copying itself is in node/copy, which calls back for the files."""
