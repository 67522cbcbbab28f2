#!/usr/bin/env bash
# Usage: start.sh [--dry-run] [--secret=NAME]... -- ARGUMENT...
# Starts `tact ARGUMENT...` on every worker. It is detached from ssh and restarts after a crash.
# Also sends the untracked files that the arguments name.
#   --secret=NAME  pass the environment variable NAME, such as HF_TOKEN, to tact

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

parse_run_options "$@"
validate_settings
pack_inputs
start_run || exit_after_failure $?
