"""Tell differences in how sites write their files from differences in their patients."""
