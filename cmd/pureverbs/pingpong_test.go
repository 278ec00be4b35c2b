package main

import (
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/uverbs"
)

func TestPingpongRefusesBadFlags(t *testing.T) {
	for line, text := range map[string]string{
		"a b":                   `unexpected argument "b"`,
		"--transport xrc":       "must be rc, uc or ud",
		"--transport UC --srq":  "only with --transport rc",
		"--transport ud -m 512": "does not apply to ud",
		"-q 4":                  "-q needs --srq",
		"--srq --num-qp=256":    "from 1 to 255",
		"--srq -r 15":           "-r is 15, but must be from 16",
		"localhost --size 0":    "want 1 to",
		"-s 1025M":              "-s is 1074790400",
		"-g -1":                 "from 0 to 255",
		"--gid-idx 256":         "from 0 to 255",
		"-n many":               `"many" for "-n, --iters" flag: want a whole number (see`,
		"localhost:1":           "give that with -p",
		"[::1]:1":               "give that with -p",
		"localhost -p 0":        "not 0",
		"--iters=-1":            "-n is -1",
		"--it=-2 -q 1":          "-n is -2",
		"--gid 256":             "from 0 to 255",
		"--ib 1":                "--ib is ambiguous: it starts --ib-dev, --ib-port",
		"-m 1500":               "-m is 1500",
		"-l 16":                 "-l is 16",
		"-p 65536":              "out of range",
		"--timeout 0":           "at least 1ms",
	} {
		execute(t.Context(), strings.Fields("pingpong -d nosuch0 "+line)...).want(t, exitUsage, text)
	}
}

func TestPingpongNeedsADeviceBeforeTheNetwork(t *testing.T) {
	execute(t.Context(), "pingpong", "-d", "nosuch0").want(t, exitFailure, uverbs.ErrNoDevice.Error())
	execute(t.Context(), "pingpong", "localhost", "-d", "nosuch0").want(t, exitFailure, uverbs.ErrNoDevice.Error())
}
