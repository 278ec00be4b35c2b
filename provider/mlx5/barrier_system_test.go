//go:build system

package mlx5

import (
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// Neither an emulator nor the model reorders memory, so only the instructions can show that a barrier is missing.

// An effect is what a kind of instruction does to the order of memory.
type effect struct{ instruction, name string }

func TestBarriersAreAssembled(t *testing.T) {
	for goarch, test := range map[string]struct {
		effects []effect          // the first that matches counts
		paths   map[string]string // what every way through a function must do
	}{
		"amd64": {
			[]effect{{`^SFENCE`, "flush"}, {`^LFENCE`, "acquire"}, {`^MOVL.*\(DX\)$`, "record"}, {`^MOVQ.*\(DI\)$`, "register"}},
			map[string]string{
				"ringSend":          "record flush (register )+flush ",
				"ringArm":           "record flush register flush ",
				"acquireFromDevice": "acquire ",
			},
		},
		"arm64": {
			[]effect{
				{`^DSB\s\$14$`, "flush"}, {`^DMB\s\$1$`, "acquire"}, {`^DMB\s\$2$`, "release"},
				{`^MOVW\s.*\)$`, "record"}, {`^(MOVD|VST4\.P)\s.*\(R[14]\)$`, "register"},
			},
			map[string]string{
				"ringSend":          "release record flush (register )+flush ",
				"ringArm":           "record flush register flush ",
				"acquireFromDevice": "acquire ",
				"releaseToDevice":   "release record ",
			},
		},
	} {
		functions := assemble(t, goarch)
		for name, want := range test.paths {
			paths := functions[name].paths(0, map[int]bool{}, test.effects)
			if len(paths) == 0 {
				t.Errorf("%s has no %s that returns", goarch, name)
			}
			for _, path := range paths {
				if !regexp.MustCompile("^" + want + "$").MatchString(path) {
					t.Errorf("on %s, %s can do %q, want %q", goarch, name, path, want)
				}
			}
		}
	}
}

type instruction struct {
	address int
	text    string
}

type listing []instruction

var (
	listedInstruction = regexp.MustCompile(`(?m)^\t0x\w+ (\d+) \(.*\.s:\d+\)\t(.*)$`)
	listedFunction    = regexp.MustCompile(`^TEXT\t.*\.(\w+)\(SB\)`)
	listedBranch      = regexp.MustCompile(`^(J\w+|CBN?Z|TBN?Z|B[A-Z]{2})\t(?:.* )?(\d+)$`)
)

// assemble returns the assembler's own listing of each function.
func assemble(t *testing.T, goarch string) map[string]listing {
	build := exec.CommandContext(t.Context(), "go", "build", "-asmflags=-S", ".")
	build.Env = append(os.Environ(), "GOOS=linux", "GOARCH="+goarch, "CGO_ENABLED=0")
	out, err := build.CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	functions, name := map[string]listing{}, ""
	for _, line := range listedInstruction.FindAllStringSubmatch(string(out), -1) {
		if start := listedFunction.FindStringSubmatch(line[2]); start != nil {
			name = start[1]
		}
		address, _ := strconv.Atoi(line[1])
		functions[name] = append(functions[name], instruction{address, line[2]})
	}
	return functions
}

// paths returns the effects on each way from instruction i to a return. A way takes each branch at most once.
func (l listing) paths(i int, taken map[int]bool, effects []effect) (paths []string) {
	if i >= len(l) {
		return nil
	}
	text := l[i].text
	if strings.HasPrefix(text, "RET") {
		return []string{""}
	}
	branch := listedBranch.FindStringSubmatch(text)
	if branch != nil && !taken[i] {
		target, _ := strconv.Atoi(branch[2])
		taken[i] = true
		paths = l.paths(slices.IndexFunc(l, func(to instruction) bool { return to.address == target }), taken, effects)
		taken[i] = false
	}
	if branch != nil && branch[1] == "JMP" {
		return paths
	}
	var own string
	if at := slices.IndexFunc(effects, func(e effect) bool { return regexp.MustCompile(e.instruction).MatchString(text) }); at >= 0 {
		own = effects[at].name + " "
	}
	for _, rest := range l.paths(i+1, taken, effects) {
		paths = append(paths, own+rest)
	}
	return paths
}

// After a look at an entry's owner, a function may only return before it calls acquireFromDevice.
func TestBarrierFollowsEveryOwnershipCheck(t *testing.T) {
	onlyCount := []string{"waiting", "Resize"} // they read no other field
	names, err := filepath.Glob("*.go")
	if err != nil {
		t.Fatal(err)
	}
	files, checks := token.NewFileSet(), 0
	for _, name := range slices.DeleteFunc(names, func(name string) bool { return strings.HasSuffix(name, "_test.go") }) {
		file, err := parser.ParseFile(files, name, nil, 0)
		if err != nil {
			t.Fatal(err)
		}
		ast.Inspect(file, func(node ast.Node) bool {
			if function, ok := node.(*ast.FuncDecl); ok {
				return !slices.Contains(onlyCount, function.Name.Name)
			}
			statements := statementsOf(node)
			for i, statement := range statements {
				if !calls(statement, "arrived", "written", "waiting") {
					continue
				}
				checks++
				rest := statements[i+1:]
				for len(rest) > 0 && onlyReturns(rest[0]) {
					rest = rest[1:]
				}
				if len(rest) == 0 || !calls(rest[0], "acquireFromDevice") {
					t.Errorf("%v: no acquireFromDevice follows", files.Position(statement.Pos()))
				}
			}
			return true
		})
	}
	if checks < 3 {
		t.Errorf("found only %d checks of the owner; were the functions renamed?", checks)
	}
}

func statementsOf(node ast.Node) []ast.Stmt {
	switch node := node.(type) {
	case *ast.BlockStmt:
		return node.List
	case *ast.CaseClause:
		return node.Body
	}
	return nil
}

// calls reports whether a statement, apart from the blocks in it, calls one of the functions.
func calls(statement ast.Stmt, functions ...string) (found bool) {
	ast.Inspect(statement, func(node ast.Node) bool {
		if call, ok := node.(*ast.CallExpr); ok {
			callee := call.Fun
			if method, ok := callee.(*ast.SelectorExpr); ok {
				callee = method.Sel
			}
			name, ok := callee.(*ast.Ident)
			found = found || ok && slices.Contains(functions, name.Name)
		}
		_, nested := node.(*ast.BlockStmt)
		return !nested
	})
	return found
}

// onlyReturns recognises `if count == 0 { return ... }`.
func onlyReturns(statement ast.Stmt) bool {
	branch, ok := statement.(*ast.IfStmt)
	if !ok || branch.Init != nil || branch.Else != nil {
		return false
	}
	_, returns := branch.Body.List[0].(*ast.ReturnStmt)
	comparison, compares := branch.Cond.(*ast.BinaryExpr)
	if !returns || !compares {
		return false
	}
	_, ofVariable := comparison.X.(*ast.Ident)
	return ofVariable
}
