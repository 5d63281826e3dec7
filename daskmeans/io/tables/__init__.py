"""Tables: files and data frames with named columns, and the rule that chooses features among those."""
