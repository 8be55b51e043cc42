"""The report's words and pictures. `summary` and `sections` write each sentence; `terminal` and `page` lay them out."""
