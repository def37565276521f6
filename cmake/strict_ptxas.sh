# Runs a compiler command, and fails if ptxas says that it serialised wgmma, made it wait or ignored setmaxnreg. Such a
# kernel is several times slower, and ptxas files most of these under "info", which no flag makes an error.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
case $output in
  *'(C75'[0-9][0-9]')'* | *'Potential Performance Loss'*)
    echo "attnkit: ptxas slowed a Hopper kernel. -DATTNKIT_STRICT_PTXAS=OFF builds it all the same." >&2
    exit 1
    ;;
esac
exit $status
