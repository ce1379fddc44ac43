"""The release. Sites compute each update themselves, so all must run the same one."""

RELEASE = "0.2.0"
