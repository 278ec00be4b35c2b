#!/bin/sh
# Runs the released programs against today's, each in both roles. In a cluster,
# even ranks are on the first host and odd ones on the second.
#
#   converse.sh BUILDS FIRST_ADDRESS SECOND_ADDRESS
builds=$1 first=$2 second=$3
port=7000 failed=0
cd "$TMPDIR" || exit

# ranks COUNT FUNCTION runs "FUNCTION RANK PROGRAMS" for each of this host's ranks, all at once.
ranks() {
	jobs=
	for rank in $(seq 0 $(($1 - 1))); do
		[ $((rank % ${SIZE:-1})) = "${RANK:-0}" ] || continue
		build=$even
		[ $((rank % 2)) = 0 ] || build=$odd
		log=$2-$rank-$build.log
		{
			$2 "$rank" "$builds/$build" >"$log" 2>&1
			status=$?
			sed "s/^/$build as rank $rank: /" "$log"
			exit $status
		} &
		jobs="$jobs $!"
	done
	for job in $jobs; do wait "$job" || failed=1; done
	[ -z "$SIZE" ] || barrier "$2"
	port=$((port + 10))
}

members() { printf '%s\n' "$first:$port" "$second:$((port + 2))" "$first:$((port + 3))"; }
pair() { "$2/peer" pair "$1" "$first:$port" "$second:0"; }
# shellcheck disable=SC2046 # each address is a word
group() { "$2/peer" group "$1" $(members); }
cast() {
	members >"members-$1"
	file=copy-$even-$1
	[ "$1" != 0 ] || file=original
	"$2/pureverbs" cast --timeout 1m --members "members-$1" --rank "$1" "$file" && cmp original "$file"
}

head -c 1000001 "$builds/today/peer" >original
for even in released today; do
	odd=today
	[ $even = released ] || odd=released
	ranks 2 pair
	ranks 3 group
	ranks 3 cast
done
exit $failed
