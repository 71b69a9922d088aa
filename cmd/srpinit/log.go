package main

import (
	"io"
	"time"

	"github.com/rs/zerolog"
)

// console turns zerolog's JSON into lines. Every event passes here, the daemon's too, so here their advice is fitted.
func (a *app) console(w io.Writer) io.Writer {
	command := a.advice()
	return zerolog.ConsoleWriter{
		Out: w, NoColor: true, TimeFormat: time.TimeOnly,
		FormatPrepare: func(event map[string]any) error {
			for key, value := range event {
				if text, isText := value.(string); isText {
					event[key] = command.FitField(key, text)
				}
			}
			return nil
		},
	}
}

func (a *app) newLog(w io.Writer, level zerolog.Level) zerolog.Logger {
	return jsonLog(a.console(w), level)
}

func jsonLog(w io.Writer, level zerolog.Level) zerolog.Logger {
	return zerolog.New(w).Level(level).With().Timestamp().Logger()
}
