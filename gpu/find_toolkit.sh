#!/usr/bin/env bash
# Prints the path of nvcc, the folder of its headers and the folder of its static runtime, or fails
# and says why. The argument is the host's compiler.
set -u

refuse() {
  echo "$*" >&2
  exit 1
}

nvcc=
for candidate in "${CUDA_HOME:+$CUDA_HOME/bin/nvcc}" "${CUDA_PATH:+$CUDA_PATH/bin/nvcc}" \
  "$(command -v nvcc)" /usr/local/cuda/bin/nvcc /opt/cuda/bin/nvcc; do
  [[ -z $nvcc && -x $candidate ]] && nvcc=$(readlink -f "$candidate")
done
[[ -n $nvcc ]] || refuse "nvcc is not in CUDA_HOME, on the PATH or in /usr/local/cuda"

# folder_of FILE FOLDER...
folder_of() {
  for folder in "${@:2}"; do
    [[ -f $folder/$1 ]] && echo "$folder" && return
  done
  refuse "$nvcc has no $1 beside it"
}
root=$(dirname "$(dirname "$nvcc")")
include=$(folder_of cuda_runtime.h "$root"/{include,targets/*/include}) || exit
lib=$(folder_of libcudart_static.a "$root"/{lib64,lib,lib/*-linux-gnu,targets/*/lib}) || exit

probe='#if CUDART_VERSION < 12050
#error "embank needs CUDA 12.5 or later"
#endif'
problem=$("$nvcc" -ccbin="$1" -std=c++20 -arch=sm_90 -E -x cu - -o /dev/null <<<"$probe" 2>&1) ||
  refuse "$nvcc cannot be used: $(grep -m 1 -E 'error|fatal' <<<"$problem")"
printf '%s\n' "$nvcc" "$include" "$lib"
