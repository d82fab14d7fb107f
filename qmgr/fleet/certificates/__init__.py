"""Certificates that renew over the channels, and the enrolment of a machine with a one-time code."""
