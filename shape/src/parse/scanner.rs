//! Words, numbers and punctuation, with the spacing and comments between them passed over.

use super::error::{ParseError, ParseErrorKind};

/// How much of a word an error message repeats.
const QUOTED_BYTES: usize = 32;

/// A position in a text. It always rests at the start of a token, or at the end.
pub(super) struct Scanner<'a> {
    text: &'a str,
    rest: &'a str,
}

impl<'a> Scanner<'a> {
    pub(super) fn new(text: &'a str) -> Result<Self, ParseError> {
        let mut scanner = Self { text, rest: text.strip_prefix('\u{feff}').unwrap_or(text) };
        scanner.advance(0)?;
        Ok(scanner)
    }

    pub(super) fn offset(&self) -> usize {
        self.text.len() - self.rest.len()
    }

    pub(super) fn at_end(&self) -> bool {
        self.rest.is_empty()
    }

    pub(super) fn at(&self, token: &str) -> bool {
        self.rest.starts_with(token)
    }

    /// Whether `text` comes next, as a whole element of a tuple.
    pub(super) fn at_element(&self, text: &str) -> bool {
        self.rest.strip_prefix(text).is_some_and(|after| after.starts_with([',', ')']))
    }

    /// What has been passed over since `offset`.
    pub(super) fn since(&self, offset: usize) -> &'a str {
        &self.text[offset..self.offset()]
    }

    /// The letters, digits and underscores that come next. There may be none.
    pub(super) fn word(&self) -> &'a str {
        let length = self.rest.bytes().take_while(|&b| b.is_ascii_alphanumeric() || b == b'_');
        &self.rest[..length.count()]
    }

    /// Passes over a token of `length` bytes, and over whatever separates it from the next.
    pub(super) fn advance(&mut self, length: usize) -> Result<(), ParseError> {
        self.rest = &self.rest[length..];
        loop {
            self.rest = self.rest.trim_start();
            if let Some(comment) = self.rest.strip_prefix("//") {
                self.rest = comment.trim_start_matches(|c| c != '\n' && c != '\r');
            } else if let Some(comment) = self.rest.strip_prefix("/*") {
                let end = comment.as_bytes().windows(2).position(|pair| pair == b"*/");
                let end = end.ok_or_else(|| self.error(ParseErrorKind::UnclosedComment))?;
                self.rest = &comment[end + 2..];
            } else {
                return Ok(());
            }
        }
    }

    /// Takes `token` if it comes next.
    pub(super) fn eat(&mut self, token: &str) -> Result<bool, ParseError> {
        let found = self.at(token);
        if found {
            self.advance(token.len())?;
        }
        Ok(found)
    }

    /// Takes `token`, or says that `expected` had to come.
    pub(super) fn expect(&mut self, token: &str, expected: &'static str) -> Result<(), ParseError> {
        if self.eat(token)? { Ok(()) } else { Err(self.expected(expected)) }
    }

    /// Takes a decimal number of at most `max`.
    pub(super) fn number(&mut self, what: &'static str, max: usize) -> Result<usize, ParseError> {
        let is_digit = |c: char| c.is_ascii_digit();
        let out_of_range = ParseErrorKind::OutOfRange { what, max };
        if self.rest.strip_prefix('-').is_some_and(|rest| rest.starts_with(is_digit)) {
            return Err(self.error(out_of_range));
        }
        let length = self.rest.bytes().take_while(u8::is_ascii_digit).count();
        if length == 0 {
            return Err(self.expected(what));
        }
        // No printer writes one, and `32,000` must not pass for a 32 and a 0.
        if length > 1 && self.at("0") {
            return Err(self.error(ParseErrorKind::LeadingZero));
        }
        let value = self.rest[..length].parse().ok().filter(|&value| value <= max);
        let value = value.ok_or_else(|| self.error(out_of_range))?;
        self.advance(length)?;
        Ok(value)
    }

    /// What comes next, short enough to quote.
    pub(super) fn found(&self) -> Option<String> {
        match self.word() {
            "" => self.rest.chars().next().map(String::from),
            word if word.len() > QUOTED_BYTES => Some(format!("{}...", &word[..QUOTED_BYTES])),
            word => Some(word.to_owned()),
        }
    }

    pub(super) fn expected(&self, expected: &'static str) -> ParseError {
        self.error(ParseErrorKind::Expected { expected, found: self.found() })
    }

    pub(super) fn error(&self, kind: impl Into<ParseErrorKind>) -> ParseError {
        self.error_at(self.offset(), kind)
    }

    pub(super) fn error_at(&self, offset: usize, kind: impl Into<ParseErrorKind>) -> ParseError {
        ParseError::new(self.text, offset, kind)
    }
}
