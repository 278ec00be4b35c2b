package main

import (
	"errors"
	"go/token"
	"go/types"
	"path"
	"slices"
	"strings"

	"golang.org/x/tools/go/packages"
)

// promised reports whether other modules can use a directory. The providers' entry points take internal types.
func promised(dir string) bool {
	top, _, _ := strings.Cut(dir, "/")
	return !slices.Contains([]string{"cmd", "examples", "internal", "tests", "tools"}, top) && path.Dir(dir) != "provider"
}

// loadSource returns the API of the module in root, and the packages of other modules that it depends on.
func loadSource(root string) (record, map[string]*types.Package, error) {
	config := &packages.Config{Dir: root, Mode: packages.NeedName}
	all, err := packages.Load(config, "./...")
	if err != nil {
		return nil, nil, err
	}
	var paths []string
	for _, pkg := range all {
		if promised(dirOf(pkg.PkgPath)) {
			paths = append(paths, pkg.PkgPath)
		}
	}
	config.Mode |= packages.NeedTypes | packages.NeedImports | packages.NeedDeps
	public, err := packages.Load(config, paths...)
	if err != nil || packages.PrintErrors(public) > 0 {
		return nil, nil, errors.Join(errors.New("the source does not compile"), err)
	}
	outside := map[string]*types.Package{}
	for pkg := range packages.Postorder(public) {
		if !strings.HasPrefix(pkg.PkgPath, modulePath) {
			outside[pkg.PkgPath] = pkg.Types
		}
	}

	names := map[*types.Package][]string{}
	var pending []*types.Package
	for _, pkg := range public {
		names[pkg.Types] = slices.DeleteFunc(pkg.Types.Scope().Names(), func(name string) bool { return !token.IsExported(name) })
		pending = append(pending, pkg.Types)
	}
	// An alias brings a type of an internal package under the promise.
	aliased := func(name *types.TypeName) {
		if pkg := name.Pkg(); outside[pkg.Path()] == nil && !slices.Contains(names[pkg], name.Name()) {
			names[pkg], pending = append(names[pkg], name.Name()), append(pending, pkg)
		}
	}
	api := record{}
	for ; len(pending) > 0; pending = pending[1:] {
		source, err := declare(pending[0], names[pending[0]], aliased)
		if err != nil {
			return nil, nil, err
		}
		api[pending[0].Path()] = string(source)
	}
	return api, outside, nil
}
