# shellcheck shell=bash disable=SC2154 # common.sh assigns tact_args and temp_directory.
# Finds where the command in tact_args writes its results, and which files it reads. Sourced by common.sh.

output_option=''
output_path=''
positional_arguments=()
input_values=()
gin_bindings=''

# argparse accepts `--name=value`, `--name value` and any prefix of a name, and the last value wins.
parse_tact_arguments() {
  local word value name=''
  if [[ ${tact_args[0]} == train ]]; then output_option=--run_dir; else output_option=--out; fi
  for word in "${tact_args[@]:1}"; do
    case $word in
      --concise | --dry_run) name=''; continue ;;
      --*=*) name=${word%%=*} value=${word#*=} ;;
      --*) name=$word; continue ;;
      *) value=$word ;;
    esac
    if [[ -n $name && $output_option == "$name"* ]]; then
      output_path=$value
    elif [[ $name == --gin_b* ]]; then
      gin_bindings=$gin_bindings$value$'\n'
    else
      input_values+=("$value")
      [[ -n $name ]] || positional_arguments+=("$value")
    fi
    name=''
  done
  # Without --out, these commands write into their first argument.
  case ${tact_args[0]} in
    evaluate | judge | diagnose | report | audit) : "${output_path:=${positional_arguments[0]:-}}" ;;
  esac
}

require_bucket_path() {
  [[ $1 == gs://?* ]] ||
    exit_with_error "tact ${tact_args[0]} would write to ${1:-its default directory} on the TPU VM's disk," \
      "which a preemption or --delete erases. $2, or use start.sh."
}

require_bucket_output() {
  local path
  case ${tact_args[0]} in
    plan | audit | serve) return ;; # These write no files.
    export | data | chat) exit_with_error "tact ${tact_args[0]} cannot write to a bucket. Run it locally." ;;
  esac
  require_bucket_path "$output_path" "Add $output_option=gs://BUCKET/NAME"
  [[ ${tact_args[0]} == judge ]] || return 0
  # judge writes into each evaluation directory. Only a file of episodes goes to --out.
  for path in ${positional_arguments[@]+"${positional_arguments[@]}"}; do
    [[ -f $CHECKOUT/$path ]] || require_bucket_path "$path" "Copy it to a bucket"
  done
}

# Only process 0 writes JAX's compilation cache, so the other hosts can read it only from a bucket.
print_compilation_cache_variable() {
  local bucket_path=${output_path#gs://}
  [[ $output_path == gs://?* ]] || return 0
  printf 'JAX_COMPILATION_CACHE_DIR=gs://%s/.tact-compilation-cache\0' "${bucket_path%%/*}"
}

# Writes inputs.tgz: the untracked files that the arguments name, directly or through gin files.
pack_inputs() (
  local value
  cd "$CHECKOUT" || exit
  list_tracked_files | tr '\0' '\n' >"$temp_directory/tracked"
  mkdir "$temp_directory/inputs"
  : >"$temp_directory/visited"
  for value in ${input_values[@]+"${input_values[@]}"}; do stage_input "$value"; done
  stage_gin_strings <<<"$gin_bindings"
  COPYFILE_DISABLE=1 tar -czhf "$temp_directory/inputs.tgz" -C "$temp_directory/inputs" .
)

# Takes any argument or gin string, and ignores it unless it is the relative path of a file or a directory.
stage_input() {
  local path=${1#./} source_path file
  path=${path%/}
  [[ -e $path || $path != *.py:* ]] || path=${path%:*} # A rubric function, FILE.py:FUNCTION.
  source_path=$path
  [[ -e $path || $path != *.gin ]] || source_path=gin/$path # gin's search path.
  [[ -e $source_path && $path != /* && $path != . ]] || return 0
  [[ /$path/ != */../* ]] ||
    exit_with_error "$1 is outside the checkout. Move it into $CHECKOUT, and name it without '..'."
  ! grep -Fxq -- "$path" "$temp_directory/visited" || return 0
  printf '%s\n' "$path" >>"$temp_directory/visited"
  if [[ -d $source_path ]]; then
    while IFS= read -rd '' file; do
      stage_file "${file#./}" "${file#./}"
    done < <(find -L "./$path" -mindepth 1 -name '.*' -prune -o -type f -print0)
  else
    stage_file "$source_path" "$path"
    [[ $path != *.gin ]] || stage_gin_strings <"$source_path"
  fi
}

# Links the file $1 into the archive's directory as $2, unless install.sh sends it.
stage_file() {
  ! grep -Fxq -- "$1" "$temp_directory/tracked" || return 0
  mkdir -p "$(dirname "$temp_directory/inputs/$2")"
  ln -sf "$PWD/$1" "$temp_directory/inputs/$2"
}

# Reads gin text from stdin, and stages each string literal outside a comment.
stage_gin_strings() {
  local token token_pattern="'[^']*'|\"[^\"]*\"|#.*"
  while IFS= read -r token; do
    [[ $token == '#'* ]] || stage_input "${token:1:${#token}-2}"
  done < <(grep -aoE "$token_pattern")
}
