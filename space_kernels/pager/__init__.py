"""The page server, which gives a resumed VM its memory as it is touched."""
