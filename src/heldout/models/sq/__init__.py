"""SQ-Transformer (Jiang, Zhou and Bansal, ACL 2024, arXiv 2402.06492)."""
