//! Takes hold of the views that a pull writes. A leaf that cannot take the sender's bytes as they are gets a temporary
//! buffer, and an ordinary copy from that.

use std::time::Instant;

use bufferry::{
    BufferView, BufferViewMut, DynamicForm, Error, ExternalGroup, ExternalWrite, Result, Shape,
    ShapeIndex, ShapeMismatch, ShapedBuffer, Transfer, TransferManager, TransferOptions,
};
use futures_util::future::BoxFuture;

use crate::Ticket;
use crate::places::{Places, has_short_runs};
use crate::plan::Plan;

pub struct Destination {
    pub plan: Plan,
    pub places: Places,
    pub writes: Vec<ExternalWrite>,
    /// For each group of the plan, its part of each write.
    pub groups: Vec<Vec<ExternalGroup>>,
    /// From the temporary buffers.
    pub copies: Vec<Transfer>,
    /// Each resolves once the earlier work on a copy's destination no longer waits for the user.
    pub before_copies: Vec<BoxFuture<'static, Result<()>>>,
}

/// A subtree of one of the views.
struct Target {
    view: usize,
    index: ShapeIndex,
    temporary: Option<ShapedBuffer>,
}

impl Destination {
    /// The leaves of `views`, one after another, are to get the ticket's, and are compatible with them. A refusal changes nothing.
    pub fn new(
        manager: &TransferManager,
        ticket: &Ticket,
        views: &mut [BufferViewMut<'_>],
        deadline: Instant,
    ) -> Result<Self> {
        views.iter_mut().try_for_each(BufferViewMut::check_writable)?;
        let targets = find_targets(manager, ticket, views, deadline)?;

        // Only now is there memory for every leaf, which a forged shape might not have had.
        let plan = Plan::new(ticket.shape(), ticket.stretches());
        let groups = plan.groups.iter().map(|_| Vec::new()).collect();
        let (places, writes, copies, before_copies) = Default::default();
        let (mut destination, mut leaf) =
            (Self { plan, places, writes, groups, copies, before_copies }, 0);
        for Target { view, index, temporary } in targets {
            let mut to = BufferViewMut::from(&mut views[view]).view_mut(&*index)?;
            let leaves = to.as_view().shape().leaf_count();
            match temporary {
                None => destination.add(&mut to, leaf)?,
                Some(mut temporary) => {
                    destination.add(&mut (&mut temporary).into(), leaf)?;
                    destination.before_copies.push(Box::pin(to.recorded()));
                    destination.copies.push(manager.copy(&temporary).over(manager, to)?);
                }
            }
            leaf += leaves;
        }
        Ok(destination)
    }

    /// Adds a view that gets the ticket's leaves from `first` on.
    fn add(&mut self, to: &mut BufferViewMut<'_>, first: usize) -> Result<()> {
        let (groups, end) = (&self.plan.groups, first + to.as_view().shape().leaf_count());
        let skipped = groups.partition_point(|group| group.leaves.end <= first);
        let shared = groups[skipped..].iter().take_while(|group| group.leaves.start < end);
        let counts = shared.map(|group| group.leaves.end.min(end) - group.leaves.start.max(first));
        let (write, parts) = to.write_externally(counts)?;
        self.groups[skipped..].iter_mut().zip(parts).for_each(|(group, part)| group.push(part));
        self.places.add(&to.as_view(), write.blocks(), &self.plan.offsets[first..end]);
        self.writes.push(write);
        Ok(())
    }
}

pub fn mismatch(within: &ShapeIndex, found: ShapeMismatch) -> Error {
    Error::Mismatch { index: within.join(&found.index), from: found.left, to: found.right }
}

/// Fails unless the leaves of `views`, one after another, are compatible with those that are `sent`.
pub fn check_leaves(sent: &Shape, views: &[BufferViewMut<'_>]) -> Result<()> {
    let count: usize = views.iter().map(|view| view.as_view().shape().leaf_count()).sum();
    if count != sent.leaf_count() {
        return Err(Error::InvalidUse(format!(
            "the ticket is for {}, which has {} leaves, but the destinations have {count}",
            sent.brief(),
            sent.leaf_count()
        )));
    }
    let mut leaves = sent.leaves().iter().enumerate();
    for view in views {
        for (ours, (position, theirs)) in view.as_view().shape().leaves().iter().zip(&mut leaves) {
            let index = || sent.leaf_index(position).unwrap_or_default();
            theirs.check_compatible(ours).map_err(|found| mismatch(&index(), found))?;
        }
    }
    Ok(())
}

fn find_targets(
    manager: &TransferManager,
    ticket: &Ticket,
    views: &[BufferViewMut<'_>],
    deadline: Instant,
) -> Result<Vec<Target>> {
    let (mut targets, mut rest, form) = (Vec::new(), ticket.shape().leaves(), ticket.form());
    for (position, view) in views.iter().enumerate() {
        let view = view.as_view();
        let (sent, later) = rest.split_at(view.shape().leaf_count());
        rest = later;
        if takes_as_they_are(&view, sent, form) {
            targets.push(Target { view: position, index: ShapeIndex::root(), temporary: None });
            continue;
        }
        let leaves = view.shape().subshapes().filter(|(_, shape)| !shape.is_tuple());
        for ((index, _), sent) in leaves.zip(sent) {
            let fits = takes_as_they_are(&view.view(&*index)?, std::slice::from_ref(sent), form);
            let temporary = (!fits).then(|| allocate_in_form(manager, sent, form, deadline));
            targets.push(Target { view: position, index, temporary: temporary.transpose()? });
        }
    }
    Ok(targets)
}

/// Whether the sender's bytes of these leaves can be read straight into the view.
fn takes_as_they_are(view: &BufferView<'_>, sent: &[Shape], form: DynamicForm) -> bool {
    let placeless = |shape: &Shape| {
        let array = shape.as_array()?;
        array.with_layout(array.layout().clone().with_memory_space(0)).ok()
    };
    let has_same_bytes = |(ours, theirs): (&Shape, &Shape)| {
        ours == theirs || placeless(ours).is_some_and(|ours| Some(ours) == placeless(theirs))
    };
    view.shape().leaves().iter().zip(sent).all(has_same_bytes)
        && view.dynamic_forms().all(|ours| ours == form)
        && !has_short_runs(view)
}

/// It waits for memory at most until the deadline, or the manager's own.
pub fn allocate(
    manager: &TransferManager,
    shape: &Shape,
    deadline: Instant,
) -> Result<ShapedBuffer> {
    let deadline = manager.deadline().map_or(deadline, |own| own.min(deadline));
    manager.with_deadline(deadline).allocate(shape)
}

fn allocate_in_form(
    manager: &TransferManager,
    shape: &Shape,
    form: DynamicForm,
    deadline: Instant,
) -> Result<ShapedBuffer> {
    if shape.is_static() {
        return allocate(manager, shape, deadline);
    }
    // A buffer has the form of the manager that allocated it.
    let options = TransferOptions::default().dynamic_form(form);
    allocate(&TransferManager::with_options(manager.device().clone(), options)?, shape, deadline)
}
