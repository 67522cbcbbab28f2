#!/usr/bin/env bash
# Usage: install.sh [--dry-run]
# Installs the files that git tracks on every worker, selects the weight cache and checks that JAX sees TPUs.

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

for word in "$@"; do parse_common_option "$word"; done
validate_settings
pack_checkout
install_checkout || exit_after_failure $?
