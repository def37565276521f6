# Runs a compiler command, and fails if ptxas says that it serialised wgmma or ignored setmaxnreg (C7507 to C7514).
# Such a kernel is several times slower, and ptxas files some of these under "info", which no flag makes an error.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
case $output in
  *C750[789]* | *C751[0-4]*)
    echo "attnkit: ptxas slowed a Hopper kernel. -DATTNKIT_STRICT_PTXAS=OFF builds it all the same." >&2
    exit 1
    ;;
esac
exit $status
