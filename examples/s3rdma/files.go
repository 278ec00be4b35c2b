package main

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"net/http"
	"os"
	"path"
	"strings"
	"syscall"
)

// files serves objects from a directory. It knows nothing of RDMA.
type files struct{ root *os.Root }

// partialPrefix starts the name of an upload in progress. It lies beside the buckets, where no request can name it.
const partialPrefix = ".partial-"

func (f files) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	name := strings.TrimPrefix(r.URL.Path, "/")
	var err error
	switch {
	case !fs.ValidPath(name) || !strings.Contains(name, "/"):
		refuse(w, http.StatusBadRequest, "InvalidURI")
	case r.Method == http.MethodGet || r.Method == http.MethodHead:
		err = f.get(w, r, name)
	case r.Method == http.MethodPut && isPlainUpload(r):
		err = f.put(w, r, name)
	default:
		refuse(w, http.StatusNotImplemented, "NotImplemented")
	}
	switch {
	case r.Method != http.MethodPut && (errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)):
		refuse(w, http.StatusNotFound, "NoSuchKey")
	case err != nil:
		log.Printf("%s %q: %q", r.Method, name, err)
		refuse(w, http.StatusInternalServerError, "InternalError")
	}
}

// isPlainUpload leaves out the PUTs whose body is not the object, such as a part, a copy, tags or signed chunks.
func isPlainUpload(r *http.Request) bool {
	for parameter := range r.URL.Query() {
		if !strings.HasPrefix(strings.ToLower(parameter), "x-") {
			return false
		}
	}
	return r.Header.Get("X-Amz-Copy-Source") == "" && !strings.HasPrefix(r.Header.Get("X-Amz-Content-Sha256"), "STREAMING-")
}

func refuse(w http.ResponseWriter, status int, code string) {
	w.Header().Set("Content-Type", "application/xml")
	w.WriteHeader(status)
	fmt.Fprintf(w, "<Error><Code>%s</Code></Error>", code)
}

func setTag(w http.ResponseWriter, info fs.FileInfo) {
	w.Header().Set("Etag", fmt.Sprintf(`"%x-%x"`, info.ModTime().UnixNano(), info.Size()))
}

func (f files) get(w http.ResponseWriter, r *http.Request, name string) error {
	file, err := f.root.Open(name)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return fs.ErrNotExist
	}
	setTag(w, info)
	w.Header().Set("Content-Type", "application/octet-stream")
	http.ServeContent(w, r, name, info.ModTime(), file)
	return nil
}

func (f files) put(w http.ResponseWriter, r *http.Request, name string) error {
	return replace(f.root, name, func(file *os.File) error {
		if _, err := io.Copy(file, r.Body); err != nil {
			return err
		}
		info, err := file.Stat()
		if err == nil {
			setTag(w, info)
		}
		return err
	})
}

// replace gives a file its name only once all of it is written.
func replace(root *os.Root, name string, fill func(*os.File) error) error {
	partial := partialPrefix + rand.Text()
	file, err := root.Create(partial)
	if err != nil {
		return err
	}
	err = errors.Join(fill(file), file.Sync(), file.Close())
	if err == nil {
		err = root.MkdirAll(path.Dir(name), 0o777)
	}
	if err == nil {
		err = root.Rename(partial, name)
	}
	if err != nil {
		return errors.Join(err, root.Remove(partial))
	}
	return nil
}
