#!/bin/sh
# Check that a prefix can be read, then copy it:  sh command_line.sh s3://bucket/prefix/ folder
set -e
safeclient doctor "$1"
safeclient get "$1" "$2"
