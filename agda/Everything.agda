{-# OPTIONS --cubical --safe #-}
module Everything where

import Torus
import WedgeOfCircles
import TransportCoherence
import NonCompositionality
import KleinBottle
import Certificate
import Dependency
