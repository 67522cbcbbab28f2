#!/usr/bin/env bash
# Usage: delete.sh [--dry-run]
# Deletes the TPU and its queued resource. Stop keep_alive.sh first, or it recreates them.

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

for word in "$@"; do parse_common_option "$word"; done
validate_settings
if [[ -z $dry_run && $(get_tpu_state) == MISSING ]]; then
  log_message "There is no $TPU_NAME in $TPU_ZONE of $TPU_PROJECT to delete."
else
  delete_tpu || { print_cost_reminder; exit 1; }
fi
