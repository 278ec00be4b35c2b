// Package docs checks the manual against the code.
package docs

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var root = filepath.Join("..", "..", "..")

// read returns the project's files that have the given extension, by path.
func read(t *testing.T, extension string) map[string]string {
	files := map[string]string{}
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && path != root && strings.HasPrefix(entry.Name(), "."):
			return fs.SkipDir
		case filepath.Ext(path) != extension:
			return nil
		}
		content, err := os.ReadFile(path)
		files[path] = strings.ReplaceAll(string(content), "\r\n", "\n")
		return err
	})
	if err != nil || len(files) == 0 {
		t.Fatalf("found %d %s files: %v", len(files), extension, err)
	}
	return files
}

func squeeze(code string) string { return strings.Join(strings.Fields(code), " ") }

var snippet = regexp.MustCompile("(?ms)^```go\n(.*?)^```")

// A snippet is a whole program, or else each of its paragraphs is an excerpt of one of the project's Go files.
func TestSnippetsCompile(t *testing.T) {
	var sources []string
	for _, source := range read(t, ".go") {
		sources = append(sources, squeeze(source))
	}
	for page, text := range read(t, ".md") {
		for _, match := range snippet.FindAllStringSubmatch(text, -1) {
			if strings.HasPrefix(match[1], "package ") {
				vet(t, page, match[1])
				continue
			}
			for paragraph := range strings.SplitSeq(match[1], "\n\n") {
				if !slices.ContainsFunc(sources, func(source string) bool { return strings.Contains(source, squeeze(paragraph)) }) {
					t.Errorf("%s: no Go file has this code:\n%s", page, paragraph)
				}
			}
		}
	}
}

func vet(t *testing.T, page, program string) {
	path := filepath.Join(t.TempDir(), "main.go")
	if err := os.WriteFile(path, []byte(program), 0o600); err != nil {
		t.Fatal(err)
	}
	if output, err := exec.CommandContext(t.Context(), "go", "vet", path).CombinedOutput(); err != nil {
		t.Errorf("%s: %v\n%s", page, err, output)
	}
}

var (
	link        = regexp.MustCompile(`\]\(([^):#\s]*)(?:#([^)]*))?\)`)
	mention     = regexp.MustCompile(`\b(docs/[a-z0-9-]+\.md)(?:#([a-z0-9-]+))?`)
	fenced      = regexp.MustCompile("(?ms)^```.*?^```")
	heading     = regexp.MustCompile(`(?m)^#+ (.*)$`)
	notInAnchor = regexp.MustCompile(`[^\pL\pN _-]`)
)

// anchors returns the anchors that GitHub gives to the headings of a page.
func anchors(page string) (all []string) {
	for _, match := range heading.FindAllStringSubmatch(fenced.ReplaceAllString(page, ""), -1) {
		all = append(all, strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return all
}

// Pages link to each other, and comments and error messages name pages too.
func TestLinksLeadSomewhere(t *testing.T) {
	pages := read(t, ".md")
	follow := func(from, target, anchor string) {
		if _, err := os.Stat(target); err != nil {
			t.Errorf("%s: %v", from, err)
		} else if anchor != "" && !slices.Contains(anchors(pages[target]), anchor) {
			t.Errorf("%s: %s has no heading #%s", from, target, anchor)
		}
	}
	for page, text := range pages {
		for _, match := range link.FindAllStringSubmatch(fenced.ReplaceAllString(text, ""), -1) {
			target := page
			if match[1] != "" {
				target = filepath.Join(filepath.Dir(page), match[1])
			}
			follow(page, target, match[2])
		}
	}
	for file, source := range read(t, ".go") {
		for _, match := range mention.FindAllStringSubmatch(source, -1) {
			follow(file, filepath.Join(root, match[1]), match[2])
		}
	}
}
