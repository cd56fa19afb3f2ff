{-# OPTIONS --cubical --safe #-}
-- Just enough about the integers to count turns.
module Integers where

open import Agda.Builtin.Int public
open import Prelude

up down minus : Int → Int
up (pos n) = pos (suc n)
up (negsuc zero) = pos zero
up (negsuc (suc n)) = negsuc n
down (pos zero) = negsuc zero
down (pos (suc n)) = pos n
down (negsuc n) = negsuc (suc n)
minus (pos zero) = pos zero
minus (pos (suc n)) = negsuc n
minus (negsuc n) = pos (suc n)

up-down : ∀ m → up (down m) ≡ m
up-down (pos zero) = refl
up-down (pos (suc n)) = refl
up-down (negsuc n) = refl

down-up : ∀ m → down (up m) ≡ m
down-up (pos n) = refl
down-up (negsuc zero) = refl
down-up (negsuc (suc n)) = refl

minus-minus : ∀ m → minus (minus m) ≡ m
minus-minus (pos zero) = refl
minus-minus (pos (suc n)) = refl
minus-minus (negsuc n) = refl

minus-up-minus : ∀ m → minus (up (minus m)) ≡ down m
minus-up-minus (pos zero) = refl
minus-up-minus (pos (suc zero)) = refl
minus-up-minus (pos (suc (suc n))) = refl
minus-up-minus (negsuc n) = refl

negative : Int → Bool
negative (pos _) = false
negative (negsuc _) = true
