"""The command line: one file per command, with no logic that the library lacks."""
