# Turns the benchmark lines that tests/bench/measure has gathered into the rows of docs/performance.md.

function grouped(number, digits, tail) {
	for (digits = sprintf("%.0f", number); length(digits) > 3; digits = substr(digits, 1, length(digits) - 3))
		tail = "," substr(digits, length(digits) - 2) tail
	return digits tail
}

# A ratio near its goal gets a third decimal, so that rounding never decides.
function rounded(ratio, goal) { return sprintf((ratio - goal) ^ 2 < 0.03 ^ 2 ? "%.3f" : "%.2f", ratio) }

function judged(ratio, goal) { return (ratio > goal + 0 ? "**" rounded(ratio, goal) "**" : rounded(ratio, goal)) " | " goal }

function against_c(goal) {
	return grouped(metric["Go-ns/msg"]) " | " grouped(metric["C-ns/msg"]) " | " judged(metric["Go/C"], goal)
}

function show(title, rows) { if (rows != "") printf "\n### %s\n\n%s", title, rows }

$1 == "label" { label = substr($0, length("label ") + 1) }

$1 ~ /^Benchmark/ && NF > 2 {
	for (i = 3; i < NF; i += 2)
		metric[$(i + 1)] = $i
	split($1, name, "[/=]")
	count = name[3] + 0
	if (name[1] == "BenchmarkWrite" && name[5] ~ /^false/)
		with_sge = rounded(metric["Go/C"], 1)
	else if (name[1] == "BenchmarkWrite")
		verbs = verbs "| " label ", " (count == 1 ? "a doorbell each" : "one for " count) " | " against_c("1.0") " | " with_sge " |\n"
	else if (name[1] == "BenchmarkConn" && count == 1)
		lone = lone "| " label ", 1 goroutine | " against_c("1.1") " |\n"
	else if (name[1] == "BenchmarkConn")
		crowd = crowd "| " label ", " count " goroutines | " against_c("0.9") " |\n"
	else if (name[1] == "BenchmarkScale")
		scale = scale sprintf("| %s | %s | %.2f | %s,000 |\n", grouped(count), grouped(metric["ns/msg"]),
			metric["msg/one-conn"], grouped(metric["ns/set-up"] / 1000))
	else if (name[1] == "BenchmarkStreams")
		streams = streams sprintf("| %s | %.3g | %.3g | %s | %.3g | %.3g |\n",
			name[2] + 0 == 64 ? "64 bytes, there and back" : "64 KiB, one after another", metric["stream-µs"],
			metric["stream-µs"] / metric["stream/rsockets"], judged(metric["stream/rsockets"], "1.0"), metric["tcp-c-µs"], metric["tcp-go-µs"])
}

END {
	show("Verbs", verbs)
	show("Blocking calls of package qp", lone crowd)
	show("Many connections", scale)
	show("Streams against rsockets", streams)
}
