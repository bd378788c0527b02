"""Every path and record in a results folder."""
