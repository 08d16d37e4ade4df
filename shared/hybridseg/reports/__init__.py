"""HTML reports, CSV tables and figures."""
