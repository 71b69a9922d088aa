package advice

import (
	"reflect"
	"strings"
)

// FitField fits the value of a key in a result or a log event, if that key is one that holds advice.
func (c Command) FitField(key, value string) string {
	switch key {
	case "next":
		return c.Fit(value)
	case "error", "message", "reason", "detail", "text", "problem":
		return c.FitMessage(value)
	}
	return value
}

// FitResult applies [Command.FitField] to each string in a command's result, by its JSON key.
// So a new kind of result needs no code of its own. It changes the result's slices in place.
func FitResult[T any](c Command, result T) T {
	c.fitValue("", reflect.ValueOf(&result).Elem())
	return result
}

func (c Command) fitValue(key string, v reflect.Value) {
	switch v.Kind() {
	case reflect.String:
		if v.CanSet() {
			v.SetString(c.FitField(key, v.String()))
		}
	case reflect.Slice:
		for i := range v.Len() {
			c.fitValue(key, v.Index(i))
		}
	case reflect.Struct:
		for field, member := range v.Fields() {
			if field.IsExported() || field.Anonymous {
				name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
				c.fitValue(name, member)
			}
		}
	case reflect.Pointer:
		c.fitValue(key, v.Elem())
	case reflect.Interface:
		if !v.IsNil() && v.CanSet() { // what an interface holds can be changed only in a copy
			copied := reflect.New(v.Elem().Type()).Elem()
			copied.Set(v.Elem())
			c.fitValue(key, copied)
			v.Set(copied)
		}
	default:
	}
}
