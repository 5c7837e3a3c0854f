//! Elementwise expressions over `f32`: names, numbers, `+ - * /` and brackets.

use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

/// Bounds the parser's recursion.
const DEEPEST: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
}

/// One operation. Its operands are earlier nodes, by their positions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Node {
    Input(usize),
    Number(f32),
    Negate(usize),
    Binary(Operator, usize, usize),
}

#[derive(Clone, Debug, Default)]
pub struct Expression {
    /// In the order of their first use.
    pub inputs: Vec<String>,
    /// The last is the result.
    pub nodes: Vec<Node>,
}

impl Expression {
    /// The result of giving each node, with the results of those before it, to `visit`.
    pub fn fold<T: Copy>(&self, mut visit: impl FnMut(Node, &[T]) -> T) -> T {
        let mut results = Vec::with_capacity(self.nodes.len());
        for &node in &self.nodes {
            results.push(visit(node, &results));
        }
        results[results.len() - 1]
    }

    pub fn evaluate(&self, input: impl Fn(usize) -> f32) -> f32 {
        self.fold(|node, values: &[f32]| match node {
            Node::Input(position) => input(position),
            Node::Number(number) => number,
            Node::Negate(x) => -values[x],
            Node::Binary(Operator::Add, x, y) => values[x] + values[y],
            Node::Binary(Operator::Subtract, x, y) => values[x] - values[y],
            Node::Binary(Operator::Multiply, x, y) => values[x] * values[y],
            Node::Binary(Operator::Divide, x, y) => values[x] / values[y],
        })
    }
}

impl FromStr for Expression {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parser = Parser { rest: text, expression: Self::default() };
        parser.sum(0)?;
        ensure!(parser.rest.is_empty(), "expected an operator at {:?}", parser.rest);
        Ok(parser.expression)
    }
}

/// Each rule returns the position of its node.
struct Parser<'a> {
    rest: &'a str,
    expression: Expression,
}

impl Parser<'_> {
    fn sum(&mut self, depth: usize) -> Result<usize> {
        self.chain([('+', Operator::Add), ('-', Operator::Subtract)], |parser| {
            parser.chain([('*', Operator::Multiply), ('/', Operator::Divide)], |parser| {
                parser.atom(depth)
            })
        })
    }

    fn chain(
        &mut self,
        operators: [(char, Operator); 2],
        operand: impl Fn(&mut Self) -> Result<usize>,
    ) -> Result<usize> {
        let mut left = operand(self)?;
        while let Some(&(_, operator)) = operators.iter().find(|(sign, _)| self.eat(*sign)) {
            let right = operand(self)?;
            left = self.push(Node::Binary(operator, left, right));
        }
        Ok(left)
    }

    fn atom(&mut self, depth: usize) -> Result<usize> {
        ensure!(depth < DEEPEST, "the expression nests more than {DEEPEST} deep");
        if self.eat('-') {
            let operand = self.atom(depth + 1)?;
            return Ok(self.push(Node::Negate(operand)));
        }
        if self.eat('(') {
            let inner = self.sum(depth + 1)?;
            ensure!(self.eat(')'), "expected `)` at {:?}", self.rest);
            return Ok(inner);
        }
        let is_number = self.rest.starts_with(|c: char| c.is_ascii_digit() || c == '.');
        let ends_word = |&(at, c): &(usize, char)| {
            let is_exponent_sign =
                is_number && "+-".contains(c) && self.rest[..at].ends_with(['e', 'E']);
            !(c.is_alphanumeric() || c == '_' || is_number && c == '.' || is_exponent_sign)
        };
        let end = self.rest.char_indices().find(ends_word).map_or(self.rest.len(), |(at, _)| at);
        let (word, rest) = self.rest.split_at(end);
        let node = match word {
            "" => bail!("expected a name, a number or `(` at {rest:?}"),
            _ if is_number => {
                Node::Number(word.parse().ok().with_context(|| format!("{word} is not a number"))?)
            }
            _ => Node::Input(self.input(word)),
        };
        self.rest = rest;
        Ok(self.push(node))
    }

    fn input(&mut self, name: &str) -> usize {
        let inputs = &mut self.expression.inputs;
        inputs.iter().position(|known| known == name).unwrap_or_else(|| {
            inputs.push(name.into());
            inputs.len() - 1
        })
    }

    fn eat(&mut self, sign: char) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(sign).map(|rest| self.rest = rest).is_some()
    }

    fn push(&mut self, node: Node) -> usize {
        self.expression.nodes.push(node);
        self.expression.nodes.len() - 1
    }
}

#[test]
fn operators_bind_as_in_arithmetic() {
    for (text, value) in [
        ("a * b + 2", 17.0),
        ("a - b - 1", -3.0),
        ("a / b / 2", 0.3),
        (" -(a + b) * -a ", 24.0),
        ("2.5e-1 + 1E+1*x_1", 30.25),
    ] {
        let expression: Expression = text.parse().unwrap();
        assert_eq!(expression.evaluate(|position| [3.0, 5.0][position]), value, "{text}");
    }
}

#[test]
fn mistakes_are_named() {
    for (text, complaint) in [
        ("", "expected a name"),
        ("a +", "expected a name"),
        ("(a", "expected `)`"),
        ("a b", "expected an operator at \"b\""),
        ("2x", "2x is not a number"),
        (&"(".repeat(10_000), "nests"),
    ] {
        let error = text.parse::<Expression>().unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}");
    }
}
