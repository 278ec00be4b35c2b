package docs

import (
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

var cause = regexp.MustCompile(`(?:tally\.NewError|tally\.WithDefaultCause)\("(\w+)"|(?m:^\t\{\w+\.\w+, "(\w+)"\},$)`)

// The doc comments of Stats promise that one page lists every cause.
func TestEveryCauseIsListed(t *testing.T) {
	page, found := read(t, ".md")[filepath.Join(root, "docs", "metrics.md")], 0
	for path, source := range read(t, ".go") {
		for _, match := range cause.FindAllStringSubmatch(source, -1) {
			if strings.HasSuffix(path, "_test.go") || match[2] != "" && !strings.HasPrefix(path, filepath.Join(root, "internal", "tally")) {
				continue
			}
			found++
			if name := match[1] + match[2]; !strings.Contains(page, "`"+name+"`") {
				t.Errorf("%s counts the cause %s, which docs/metrics.md lacks", path, name)
			}
		}
	}
	if found == 0 {
		t.Error("the test has found no cause in the code")
	}
}
