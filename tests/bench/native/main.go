//go:build system && cgo && linux

package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
)

func main() {
	if err := run(os.Args[1:], os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "native:", err)
		os.Exit(1)
	}
}

func run(args []string, out io.Writer) error {
	var (
		flags     = flag.NewFlagSet("tests/bench/native/run", flag.ExitOnError)
		rounds    = flags.Int("rounds", 10, "times to measure each side")
		laps      = flags.Int("laps", 64, fmt.Sprintf("laps of %d requests in a round", lapRequests))
		only      = flags.String("only", "", "measure only the workloads whose names match this `regexp`, such as mlx5/request=send")
		csvPath   = flags.String("csv", "", "also write the table to this `file`")
		benchPath = flags.String("bench", "", "write every round to this `file`, for benchstat")
	)
	if err := flags.Parse(args); err != nil {
		return err
	}
	selected, err := regexp.Compile(*only)
	if err != nil {
		return fmt.Errorf("-only: %w", err)
	}
	list := slices.DeleteFunc(workloads(), func(w workload) bool { return !selected.MatchString(w.String()) })
	switch {
	case flags.NArg() > 0:
		return fmt.Errorf("%q is not a flag; see -h", flags.Arg(0))
	case *rounds < 1 || *laps < 1:
		return errors.New("-rounds and -laps must be at least 1")
	case len(list) == 0:
		return fmt.Errorf("the name of no workload matches %q; they are like %v", *only, workloads()[0])
	}
	results, err := measure(list, *rounds, *laps)
	if err != nil {
		return err
	}
	return errors.Join(writeText(out, results), save(*csvPath, writeCSV, results), save(*benchPath, writeRounds, results))
}

func save(path string, write func(io.Writer, []result) error, results []result) error {
	if path == "" {
		return nil
	}
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(write(file, results), file.Close())
}
