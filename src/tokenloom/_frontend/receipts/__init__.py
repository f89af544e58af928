"""Fingerprints and receipts, and the audit of a reply against its receipt."""
