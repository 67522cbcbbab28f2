#!/usr/bin/env bash
# Usage: create.sh [--dry-run]
# Queues a TPU VM or pod and waits until it is ready. Reuses a healthy TPU and replaces a preempted one.

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

for word in "$@"; do parse_common_option "$word"; done
validate_settings
resolve_runtime_version
trap 'rm -rf "$temp_directory"; print_cost_reminder' EXIT
provision_tpu
