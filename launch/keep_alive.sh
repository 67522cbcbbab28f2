#!/usr/bin/env bash
# Usage: keep_alive.sh [--dry-run] [--delete] [--secret=NAME]... -- ARGUMENT...
# Creates the TPU, installs and starts `tact ARGUMENT...`, and repeats that after each preemption.
# The command must write to gs://. Exits with the run's status. Ctrl-C does not stop the run.
#   --delete       delete the TPU when the run finishes or fails
#   --secret=NAME  pass the environment variable NAME, such as HF_TOKEN, to tact

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

should_delete=''
has_started=''
statuses=''

parse_keep_alive_option() { if [[ $1 == --delete ]]; then should_delete=1; else parse_common_option "$1"; fi; }

get_worker_statuses() {
  run_ssh_command all "if test -f $WORKER_SCRIPT; then bash $WORKER_SCRIPT status; else echo 'run: not_installed'; fi"
}

# $1 is a pattern for the start of a status.
has_worker_status() { grep -q "^run: $1" <<<"$statuses"; }

try_start_run() {
  local status=0
  start_run || status=$?
  case $status in
    0) has_started=1 ;;
    2) exit 2 ;; # Another command is running on the TPU. Do not stop it.
    *) record_failure "Could not start the run" ;;
  esac
}

# Exits with the run's status, $1.
finish_run() {
  run_ssh_command all 'tail -n 20 tact/log' || true
  log_message "The run ended with status $1."
  if [[ -n $should_delete ]]; then
    until delete_tpu; do
      record_failure "Could not delete $TPU_NAME"
      sleep "$TPU_POLL_SECONDS"
    done
    trap 'rm -rf "$temp_directory"' EXIT
  else
    stop_run || true # The other workers would block on the failed worker.
  fi
  exit "$1"
}

option_parser=parse_keep_alive_option parse_run_options "$@"
validate_settings
resolve_runtime_version
require_bucket_output
# Packed once, so that later edits do not reach a resumed run.
pack_checkout
pack_inputs

if [[ -n $dry_run ]]; then
  create_tpu
  install_checkout
  start_run
  get_worker_statuses
  [[ -z $should_delete ]] || delete_tpu
  exit
fi

trap 'rm -rf "$temp_directory"; print_cost_reminder' EXIT
while true; do
  provision_tpu
  if ! statuses=$(get_worker_statuses 2>"$temp_directory/error") || ! has_worker_status ''; then
    cat "$temp_directory/error" >&2
    log_message "Some workers did not report their status. Retrying."
  elif has_worker_status not_installed || { [[ -z $has_started ]] && ! has_worker_status running; }; then
    has_started=''
    if stop_run && install_checkout; then try_start_run; else record_failure "Could not install"; fi
  elif [[ -z $has_started ]] || has_worker_status idle; then
    try_start_run
  elif has_worker_status 'exited [1-9]'; then
    finish_run "$(awk '/^run: exited [1-9]/ { print $3; exit }' <<<"$statuses")"
  elif has_worker_status running; then
    reset_failures
  else
    finish_run 0
  fi
  sleep "$TPU_POLL_SECONDS"
done
