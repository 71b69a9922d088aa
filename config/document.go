package config

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

func readText(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	b, err := io.ReadAll(io.LimitReader(f, maxFileSize+1))
	if err != nil {
		return "", err
	} else if len(b) > maxFileSize {
		return "", fmt.Errorf("%s is larger than the limit of 1 MiB", path)
	}
	b, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), b)
	return string(b), err
}

// parseDocument returns a file's syntax tree, in YAML's terms whatever its format. Viper's own
// readers would not do: they turn 0002000000001234 into another number, and drop repeated keys.
func parseDocument(path, text string) (*yaml.Node, error) {
	switch strings.ToLower(filepath.Ext(path)) {
	case ".toml":
		return parseTOML(text)
	case ".json":
		return parseJSON(text)
	default:
		return parseYAML(text)
	}
}

func parseYAML(text string) (*yaml.Node, error) {
	if err := checkYAMLLimits(text); err != nil {
		return nil, err
	}
	found, decoder := &yaml.Node{Kind: yaml.MappingNode}, yaml.NewDecoder(strings.NewReader(text))
	for {
		var document yaml.Node
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF):
			return found, nil
		case err != nil:
			return nil, fmt.Errorf("%w (indent with spaces, and quote a value that starts with [ or ends in a colon)", err)
		case isNull(document.Content[0]):
		case len(found.Content) > 0:
			return nil, fmt.Errorf("line %d starts a second document, and there can be only one", document.Line)
		default:
			found = document.Content[0]
		}
	}
}

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.Tag == "!!null" }

// converted is the tag of a number whose spelling is lost, or is not text in its format.
const converted = "!converted"

func parseTOML(text string) (*yaml.Node, error) {
	if err := checkTOMLLimits(text); err != nil {
		return nil, err
	}
	var document map[string]any
	err := toml.Unmarshal([]byte(text), &document)
	if e, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := e.Position()
		err = fmt.Errorf("line %d: %w (quote every ID, address and duration)", line, err)
	}
	return fromTOML(document), err
}

func fromTOML(value any) *yaml.Node {
	n := &yaml.Node{Kind: yaml.ScalarNode}
	switch v := value.(type) {
	case map[string]any:
		n.Kind = yaml.MappingNode
		for _, key := range slices.Sorted(maps.Keys(v)) {
			n.Content = append(n.Content, fromTOML(key), fromTOML(v[key]))
		}
	case []any:
		n.Kind = yaml.SequenceNode
		for _, item := range v {
			n.Content = append(n.Content, fromTOML(item))
		}
	case string:
		n.Value = v
	default:
		n.Tag = converted
		n.Value = fmt.Sprint(v)
	}
	return n
}

func parseJSON(text string) (*yaml.Node, error) {
	r := jsonReader{text: text, decoder: json.NewDecoder(strings.NewReader(text)), line: 1}
	r.decoder.UseNumber()
	root, err := r.node(0)
	if errors.Is(err, errTooDeep) {
		return nil, fmt.Errorf("line %d: %w", r.line, err)
	}
	// Unmarshal gives the place of a syntax error, and also finds text after the value.
	invalid := json.Unmarshal([]byte(text), new(json.RawMessage))
	if e, ok := errors.AsType[*json.SyntaxError](invalid); ok {
		return nil, fmt.Errorf("line %d: %w (quote every ID, address and duration)", lineAt(text, int(e.Offset)), invalid)
	}
	return root, err
}

// jsonReader turns JSON tokens into nodes that have line numbers.
type jsonReader struct {
	text    string
	decoder *json.Decoder

	line, offset int // where the last token ended
}

func (r *jsonReader) token() (json.Token, error) {
	token, err := r.decoder.Token()
	end := int(r.decoder.InputOffset())
	r.line += strings.Count(r.text[r.offset:end], "\n")
	r.offset = end
	return token, err
}

// node reads a key or a value that is inside depth brackets.
func (r *jsonReader) node(depth int) (*yaml.Node, error) {
	token, err := r.token()
	if err != nil {
		return nil, err
	}
	n := &yaml.Node{Kind: yaml.ScalarNode, Line: r.line, Value: fmt.Sprint(token)}
	switch token := token.(type) {
	case json.Delim:
		n.Kind = yaml.SequenceNode
		if token == '{' {
			n.Kind = yaml.MappingNode
		}
		n.Content, err = r.content(depth + 1)
	case json.Number:
		n.Tag = converted
	case nil:
		n.Tag = "!!null"
	}
	return n, err
}

// content reads the rest of an object or array, including its closing bracket.
func (r *jsonReader) content(depth int) ([]*yaml.Node, error) {
	if depth > maxDepth {
		return nil, errTooDeep
	}
	var nodes []*yaml.Node
	for r.decoder.More() {
		n, err := r.node(depth)
		if err != nil {
			return nil, err
		}
		nodes = append(nodes, n)
	}
	_, err := r.token()
	return nodes, err
}
