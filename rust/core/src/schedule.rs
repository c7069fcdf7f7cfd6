//! Runs counted in optimizer updates.
//!
//! An order's epochs lie end to end, and update u takes the next G(u) positions of them. A
//! [`Schedule`] is G, whatever the ranks. A [`Timetable`] cuts the updates into one job's steps.
//! Both are tables with a row for each change, so every query is a binary search.

use std::ops::Range;

use crate::error::{MAX_LEN, check_bound, check_range};
use crate::{Cut, Deal, Error, Layout, Pool, Result, Tail};

#[derive(Clone, Copy, Debug)]
struct Phase {
    first_update: u64,
    first_position: u64,
    size: u64,
}

impl Phase {
    fn position_of(self, update: u64) -> Result<u64> {
        (update - self.first_update)
            .checked_mul(self.size)
            .and_then(|samples| samples.checked_add(self.first_position))
            .filter(|&position| position <= MAX_LEN)
            .ok_or_else(|| {
                Error::Invalid(format!("{update} updates take more than 2**63 - 1 samples"))
            })
    }
}

/// The global batch size of every update.
pub struct Schedule(Vec<Phase>);

impl Schedule {
    /// From (first update, global batch size), ascending from update 0.
    pub fn new(entries: &[(u64, u64)]) -> Result<Self> {
        let mut phases: Vec<Phase> = Vec::with_capacity(entries.len());
        for (at, &(first_update, size)) in entries.iter().enumerate() {
            check_range("a global batch size", size, 1, MAX_LEN)?;
            let first_position = match phases.last() {
                None if first_update == 0 => 0,
                None => {
                    return Err(Error::Invalid(format!(
                        "a schedule must start at update 0, but entry 0 is at {first_update}"
                    )));
                }
                Some(last) if last.first_update < first_update => last.position_of(first_update)?,
                Some(last) => {
                    return Err(Error::Invalid(format!(
                        "a schedule must be sorted by update, but entry {at} at {first_update} \
                         follows {}",
                        last.first_update
                    )));
                }
            };
            phases.push(Phase { first_update, first_position, size });
        }
        if phases.is_empty() {
            return Err(Error::Invalid("a schedule must have an entry, got none".into()));
        }
        Ok(Self(phases))
    }

    fn phase_of(&self, update: u64) -> usize {
        self.0.partition_point(|phase| phase.first_update <= update) - 1
    }

    /// The positions that the updates before this one take.
    pub fn samples_before(&self, update: u64) -> Result<u64> {
        self.0[self.phase_of(update)].position_of(update)
    }

    /// The update that takes a position.
    pub fn update_at(&self, position: u64) -> u64 {
        let phase = self.0[self.0.partition_point(|phase| phase.first_position <= position) - 1];
        phase.first_update + (position - phase.first_position) / phase.size
    }
}

/// Consecutive updates of one size, none of them skipped.
#[derive(Clone, Debug)]
struct Stretch {
    first_update: u64,
    first_step: u64,
    positions: Range<u64>,
    size: u64,
    /// One rank's rows in a step.
    rows: u64,
    /// The steps in an update. Where the job does not divide the size, the last would be short.
    accumulation: u64,
}

/// A step's place in its update.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    pub update: u64,
    pub batch: u64,
    pub accumulation: u64,
}

/// One job's steps through a run. They are numbered from 0, and skipped updates have none.
pub struct Timetable {
    stretches: Vec<Stretch>,
    replicas: u64,
    steps: u64,
}

impl Timetable {
    /// `skips` ascend and do not overlap. With no `batch_size`, an update is one step.
    pub fn new(
        schedule: &Schedule,
        num_updates: u64,
        skips: &[Range<u64>],
        replicas: u64,
        batch_size: Option<u64>,
    ) -> Result<Self> {
        check_range("num_replicas", replicas, 1, MAX_LEN)?;
        check_range("batch_size", batch_size.unwrap_or(1), 1, MAX_LEN / replicas)?;
        let mut table = Self { stretches: Vec::new(), replicas, steps: 0 };
        let mut update = 0;
        for skip in skips.iter().chain([&(num_updates..num_updates)]) {
            let stop = skip.start.min(num_updates);
            while update < stop {
                let at = schedule.phase_of(update);
                let phase = schedule.0[at];
                let end = schedule.0.get(at + 1).map_or(stop, |next| next.first_update.min(stop));
                let rows = batch_size.unwrap_or(phase.size.div_ceil(replicas));
                let accumulation = phase.size.div_ceil(rows * replicas);
                table.stretches.push(Stretch {
                    first_update: update,
                    first_step: table.steps,
                    positions: phase.position_of(update)?..phase.position_of(end)?,
                    size: phase.size,
                    rows,
                    accumulation,
                });
                table.steps += (end - update) * accumulation;
                update = end;
            }
            update = update.max(skip.end);
        }
        Ok(table)
    }

    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// The stretch that holds a step, and the step's number there.
    fn find(&self, step: u64) -> Result<(usize, u64)> {
        check_bound("step", step, self.steps)?;
        let at = self.stretches.partition_point(|stretch| stretch.first_step <= step) - 1;
        Ok((at, step - self.stretches[at].first_step))
    }

    pub fn step(&self, step: u64) -> Result<Step> {
        let (at, step) = self.find(step)?;
        let Stretch { first_update, accumulation, .. } = self.stretches[at];
        Ok(Step {
            update: first_update + step / accumulation,
            batch: step % accumulation,
            accumulation,
        })
    }

    /// The position once every rank has taken a step.
    pub fn position_after(&self, step: u64) -> Result<u64> {
        let (at, step) = self.find(step)?;
        let Stretch { ref positions, size, rows, accumulation, .. } = self.stretches[at];
        let (updates, batch) = ((step + 1) / accumulation, (step + 1) % accumulation);
        Ok(positions.start + updates * size + batch * rows * self.replicas)
    }

    /// The step that takes a position, or else the first one after it; or else the count of steps.
    pub fn step_at(&self, position: u64) -> u64 {
        let at = self.stretches.partition_point(|stretch| stretch.positions.end <= position);
        self.stretches.get(at).map_or(self.steps, |stretch| {
            let offset = position.saturating_sub(stretch.positions.start);
            let batch = offset % stretch.size / (stretch.rows * self.replicas);
            stretch.first_step + offset / stretch.size * stretch.accumulation + batch
        })
    }

    /// Refuses the first size, from a step on, that the job does not divide.
    pub fn check_from(&self, step: u64) -> Result<()> {
        let Ok((first, _)) = self.find(step) else { return Ok(()) };
        let update = self.step(step)?.update;
        self.stretches[first..].iter().try_for_each(|stretch| self.check(stretch, update))
    }

    fn check(&self, stretch: &Stretch, from_update: u64) -> Result<()> {
        let (&Stretch { size, rows, accumulation, .. }, replicas) = (stretch, self.replicas);
        if size == accumulation * rows * replicas {
            return Ok(());
        }
        let job = match size % replicas {
            0 => format!("batches of {rows} on {replicas} ranks"),
            _ => format!("{replicas} ranks"),
        };
        Err(Error::Invalid(format!(
            "global_batch_size is {size} at update {}, which does not divide into {job}",
            stretch.first_update.max(from_update)
        )))
    }

    /// A deal that has a rank's step and those after it of the same size, and the step's number
    /// in that deal.
    pub fn deal(&self, step: u64, rank: u64, cut: Cut) -> Result<(Deal, u64)> {
        let (at, inner) = self.find(step)?;
        let stretch = &self.stretches[at];
        self.check(stretch, self.step(step)?.update)?;
        let (replicas, batch_size) = (self.replicas, stretch.rows);
        let layout = Layout { replicas, rank, batch_size, tail: Tail::Drop, cut };
        Ok((Deal::new(stretch.positions.end, stretch.positions.start, layout)?, inner))
    }

    /// A rank's pool in the update that a step belongs to.
    pub fn pool(&self, step: u64, rank: u64) -> Result<Pool> {
        let (at, inner) = self.find(step)?;
        let stretch = &self.stretches[at];
        self.check(stretch, self.step(step)?.update)?;
        let first = stretch.positions.start + inner / stretch.accumulation * stretch.size;
        Pool::new(first..first + stretch.size, self.replicas, rank, stretch.rows)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn a_timetable_matches_a_walk_through_every_update(
            changes in vec((1..5u64, 1..4u64), 1..5),
            skipped in vec(any::<bool>(), 0..20),
            (replicas, batch_size) in (1..4u64, 1..4u64),
        ) {
            let width = replicas * batch_size;
            let (mut entries, mut first) = (Vec::new(), 0);
            for (updates, accumulation) in changes {
                entries.push((first, accumulation * width));
                first += updates;
            }
            let schedule = Schedule::new(&entries)?;
            let updates = 0..skipped.len() as u64;
            let skips: Vec<_> =
                updates.clone().filter(|&u| skipped[u as usize]).map(|u| u..u + 1).collect();
            let table = Timetable::new(&schedule, updates.end, &skips, replicas, Some(batch_size))?;
            table.check_from(0)?;
            let (mut step, mut position) = (0, 0);
            for update in updates {
                let accumulation = entries.iter().rfind(|entry| entry.0 <= update).unwrap().1 / width;
                prop_assert_eq!(schedule.samples_before(update)?, position);
                for batch in 0..accumulation {
                    prop_assert_eq!(table.step_at(position), step);
                    position += width;
                    prop_assert_eq!(schedule.update_at(position - 1), update);
                    if !skipped[update as usize] {
                        prop_assert_eq!(table.step(step)?, Step { update, batch, accumulation });
                        prop_assert_eq!(table.position_after(step)?, position);
                        let (deal, inner) = table.deal(step, 0, Cut::Runs)?;
                        prop_assert_eq!(deal.position_after(inner + 1), position);
                        step += 1;
                    }
                }
            }
            prop_assert_eq!(table.steps(), step);
        }
    }
}
