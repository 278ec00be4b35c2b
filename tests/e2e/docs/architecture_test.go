package docs

import (
	"go/parser"
	"go/token"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	diagram = regexp.MustCompile("(?s)```text\n(.*?)```")
	// outsideLibrary matches the folders that the diagram leaves out.
	outsideLibrary = regexp.MustCompile(`^(cmd|examples|tests|tools|internal/test|internal/provider/providertest)/`)
)

// drawnPackages returns the folders in the architecture's diagram, in reading order.
func drawnPackages(t *testing.T) (folders []string) {
	const labelWidth = len("Upper packages   ")
	match := diagram.FindStringSubmatch(read(t, ".md")[filepath.Join(root, "docs", "architecture.md")])
	if match == nil {
		t.Fatal("the architecture has no diagram")
	}
	for line := range strings.Lines(match[1]) {
		for _, word := range strings.Fields(line[min(labelWidth, len(line)):]) {
			parent, names, _ := strings.Cut(strings.TrimSuffix(word, "}"), "{")
			for name := range strings.SplitSeq(names, ",") {
				folders = append(folders, parent+name)
			}
		}
	}
	return folders
}

func TestFoldersMatchTheDiagram(t *testing.T) {
	drawn, found := drawnPackages(t), map[string]bool{}
	for path, source := range read(t, ".go") {
		name := strings.TrimPrefix(filepath.ToSlash(path), filepath.ToSlash(root)+"/")
		if strings.HasSuffix(name, "_test.go") || outsideLibrary.MatchString(name) {
			continue
		}
		folder := filepath.ToSlash(filepath.Dir(name))
		found[folder] = true
		position := slices.Index(drawn, folder)
		if position < 0 {
			t.Errorf("%s: the diagram lacks %s", name, folder)
			continue
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, source, parser.ImportsOnly)
		if err != nil {
			t.Fatal(err)
		}
		for _, spec := range file.Imports {
			imported, ours := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), "github.com/pureverbs/pureverbs/")
			if ours && !slices.Contains(drawn[position:], imported) {
				t.Errorf("%s imports %s, which does not follow it in the diagram", name, imported)
			}
		}
	}
	for _, folder := range drawn {
		if !found[folder] {
			t.Errorf("the diagram has %s, which is no package", folder)
		}
	}
}
