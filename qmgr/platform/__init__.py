"""Every system call that is particular to Linux. This package imports nothing else of qmgr."""
