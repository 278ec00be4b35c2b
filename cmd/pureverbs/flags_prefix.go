package main

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// spellingOf is the annotation with which a flag's second name points to its first.
const spellingOf = "spelling of"

// addSpelling gives a flag a hidden second name, which is that of the C program whose flags cmd takes.
func addSpelling(cmd *cobra.Command, name, spelling string) {
	twin := *cmd.Flags().Lookup(name)
	twin.Name, twin.Shorthand, twin.Hidden = spelling, "", true
	twin.Annotations = map[string][]string{spellingOf: {name}}
	cmd.Flags().AddFlag(&twin)
}

// longFlags maps every spelling of a command's long flags to the first.
type longFlags map[string]string

// startingWith returns one spelling of each flag that typed can stand for.
func (l longFlags) startingWith(typed string) []string {
	if _, whole := l[typed]; whole {
		return []string{typed}
	}
	matches := map[string]string{}
	for spelling, name := range l {
		if strings.HasPrefix(spelling, typed) {
			matches[name] = min(cmp.Or(matches[name], spelling), spelling)
		}
	}
	return slices.Sorted(maps.Values(matches))
}

// acceptPrefixes lets an unambiguous prefix stand for a long flag, as getopt_long
// does in the C program whose flags cmd takes. Call it when cmd has all its flags.
func acceptPrefixes(cmd *cobra.Command) {
	long := longFlags{"help": "help"} // which cobra adds later
	cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		long[flag.Name] = flag.Name
		if first := flag.Annotations[spellingOf]; first != nil {
			long[flag.Name] = first[0]
		}
	})
	cmd.Flags().SetNormalizeFunc(func(_ *pflag.FlagSet, typed string) pflag.NormalizedName {
		if matches := long.startingWith(typed); len(matches) == 1 {
			typed = matches[0]
		}
		return pflag.NormalizedName(typed)
	})

	explainOthers := cmd.FlagErrorFunc()
	cmd.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		unknown, ok := errors.AsType[*pflag.NotExistError](err)
		if ok && unknown.GetSpecifiedShortnames() == "" {
			typed := unknown.GetSpecifiedName()
			if matches := long.startingWith(typed); len(matches) > 1 {
				return usageErrorf("--%s is ambiguous: it starts --%s", typed, strings.Join(matches, ", --"))
			}
		}
		return explainOthers(cmd, err)
	})
}
