"""Backup, restore, verify and salvage. Backup and verify run in the caller's process, even while the daemon runs."""
