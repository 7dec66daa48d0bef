//! How large periods should be: by the lifetimes that are written, and by `max_size`.

mod disk;
mod lifetimes;

pub use self::{
    disk::{Measured, PERIODS_IN_A_CAP, trimming},
    lifetimes::{Lifetimes, MOST_LIFETIMES, may_choose_period},
};
