"""Questions that are asked of all the sites, and answered with a report."""
