# shellcheck shell=bash
# Creates the toolchain under .dev/ when it is missing or out of date, and puts it on PATH.

enter_environment() {
  mkdir -p "$root/.dev"
  local prefix
  prefix=$(cd "$root/.dev" && pwd -P)/env
  if ! cmp -s "$root/environment.yml" "$prefix/environment.yml"; then
    micromamba create --yes --quiet --prefix "$prefix" --file "$root/environment.yml" >&2
    cp "$root/environment.yml" "$prefix/"
  fi
  export PATH=$prefix/bin:$PATH CMAKE_PREFIX_PATH=$prefix CXX=${RANKWISE_CXX:-clang++}
  export CCACHE_DIR=$root/.dev/ccache CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
}
