"""Arrays that read rectangular selections, and the operations on them that do not depend on a format."""
