"""Statistics on the seeds of two arms, and the rules that decide by them. Larger is better, and tests are one-sided."""
