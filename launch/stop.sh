#!/usr/bin/env bash
# Usage: stop.sh [--dry-run]
# Stops the run on every worker without deleting the TPU.

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

for word in "$@"; do parse_common_option "$word"; done
validate_settings
stop_run
print_cost_reminder
